from zephon_prep.cli.main import main

main()
