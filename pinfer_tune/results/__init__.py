"""What a search leaves behind: tuned.json, and the folder around it."""
