"""FedAvg beside Flower and pfl. The peers' interpreters import this package too, and do not have pcngd."""
