from fabwatch.cli.main import main

main()
