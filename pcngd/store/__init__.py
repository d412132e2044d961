"""What a results folder holds: its files, their formats and the measures' names. Writer and readers share it."""
