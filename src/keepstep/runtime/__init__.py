"""What belongs to the process as a whole: errors, warnings, the log, signals, forks and exit."""
