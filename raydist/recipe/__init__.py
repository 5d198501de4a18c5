"""What a job was trained from, so that an edited script can be told from the same one run again."""
