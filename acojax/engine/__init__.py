"""Loops, random streams and placement. Knows no algorithm and no problem."""
