"""Random work on real workers while everything around them is broken: `make chaos`."""
