"""The check of one graph per rank: list each rank's calls, then play them against each other. Nothing is computed."""
