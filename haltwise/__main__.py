from haltwise.cli import main

main()
