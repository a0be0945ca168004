from lpaa.cli.main import main

main()
