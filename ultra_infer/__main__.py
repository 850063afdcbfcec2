from ultra_infer.cli import main

main()
