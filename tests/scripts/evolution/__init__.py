print("evolution is loaded")
