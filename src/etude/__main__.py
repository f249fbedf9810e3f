from etude.cli import app

app(prog_name="etude")
