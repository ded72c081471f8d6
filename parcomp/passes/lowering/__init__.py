"""The passes that turn a placed program into the program of one device."""
