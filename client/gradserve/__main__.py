from gradserve.cli import main

main()
