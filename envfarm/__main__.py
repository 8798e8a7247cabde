from envfarm.cli import main

main()
