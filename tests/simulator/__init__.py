"""A package, so that `simulator.handmade` means this folder and not the project's simulator/."""
