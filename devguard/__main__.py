from devguard.cli import main

main()
