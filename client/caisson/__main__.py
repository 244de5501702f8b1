from caisson.cli import main

main()
