"""How the ranks of one host find each other: a private folder with a state file and a socket for each."""
