"""The program of a core: tile functions, and the sequencer that calls them."""
