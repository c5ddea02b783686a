"""Process-wide concerns: errors, warnings, logging, signals, forks and exit."""
