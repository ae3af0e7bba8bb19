from rlkit.cli.main import main

main()
