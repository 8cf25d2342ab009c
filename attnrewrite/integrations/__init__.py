"""One module for each library that hosts us. Importing it imports that library, and registers our name there."""
