"""The subcommands of `npuc`, and the files that they read and write."""
