from gradsan.cli import main

main(prog_name="gradsan")
