"""The process that runs the loop for one session, and the means by which other processes find and control it."""
