"""Opening, lending and watching connections, and what their errors mean."""
