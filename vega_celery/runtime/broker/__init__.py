"""Messages, their routes, and the connections that carry them."""
