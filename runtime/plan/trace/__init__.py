"""From a stream program and one call's integers to launches."""
