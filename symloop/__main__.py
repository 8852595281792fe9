from symloop.cli import main

main()
