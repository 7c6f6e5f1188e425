"""Reading tensor files and writing files safely, whatever they hold."""
