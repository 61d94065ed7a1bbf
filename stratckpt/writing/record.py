from stratckpt.record.model import FileSums as FileSums
