"""Records what a job was trained from, to tell an edited script from the same one run again."""
