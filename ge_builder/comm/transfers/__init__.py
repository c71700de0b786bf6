"""Sends and receives that go on in the background, apart from the collectives and in any order."""
