"""The container, its index, and its reader and writer."""
