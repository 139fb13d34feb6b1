"""One function per command. Each imports what it needs, so that --help is quick."""
