"""Gymnasium's MuJoCo tasks, version 5, on the models that the installed package ships."""
