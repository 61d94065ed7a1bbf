from stratckpt.record.provenance import header_notes as header_notes
from stratckpt.record.provenance import recorded_checksum_problems as recorded_checksum_problems
from stratckpt.record.provenance import with_record as with_record
from stratckpt.record.unfinished import unfinished_problem as unfinished_problem
from stratckpt.record.unfinished import unwritten_files as unwritten_files
