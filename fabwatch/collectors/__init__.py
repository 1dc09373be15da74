"""Sources: the code that reads counters, cabling and jobs from the outside world."""
