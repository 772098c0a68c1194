"""Running the stages from outside: DVC in a child process, and a Prefect task around each stage."""
