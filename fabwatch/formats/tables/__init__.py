"""Users' tables: traces, cabling, jobs, hosts and pace, however they were saved."""
