"""The workflows of the chaos run: what they are, what they do, who calls them, and what they leave behind."""
