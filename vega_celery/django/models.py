"""Django sends `post_migrate` only to apps that have this module. The tables are not Django models."""
