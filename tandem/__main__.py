from tandem.tools.cli import main

main()
