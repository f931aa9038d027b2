"""The compiler passes, one to a file, and the analyses that they share. `pipeline` lists them."""
