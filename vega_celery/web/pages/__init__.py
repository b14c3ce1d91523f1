"""The dashboard's request handlers. Starlette runs them in threads, since they block on the database."""
