"""What the daemon runs on: tasks, worker threads, secrets, metrics and connections to drivers."""
