"""The one episode loop, its seeds and its workers."""
