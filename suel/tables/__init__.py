"""The Table type, and multithreaded passes over its rows."""
