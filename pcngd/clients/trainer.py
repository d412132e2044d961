from pcngd.training.by_class import ClassTrainer as ClientTrainer

__all__ = ["ClientTrainer"]
