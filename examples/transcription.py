"""Four processes transcribe recordings, and one Whisper runs their waiting calls as a batch.

pip install '.[transformers]'
python examples/transcription.py RECORDING.wav...    # 16 kHz, 16 bits, mono, up to 30 s each
"""

import sys
import wave
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np

import nnburst


class Whisper:
    def __init__(self, name):
        from transformers import WhisperForConditionalGeneration, WhisperProcessor

        self.processor = WhisperProcessor.from_pretrained(name)
        self.model = WhisperForConditionalGeneration.from_pretrained(name)

    def transcribe(self, sounds):
        """Takes a list of arrays, of any lengths, and returns a text for each."""
        inputs = self.processor(
            sounds, sampling_rate=16000, return_attention_mask=True, return_tensors="pt"
        )
        tokens = self.model.generate(**inputs, language="en")
        return self.processor.batch_decode(tokens, skip_special_tokens=True)


def share_whisper():
    return nnburst.share(Whisper, args=["openai/whisper-tiny"], batched=["transcribe"], max_batch=8)


def transcribe_file(whisper, path):
    with wave.open(path) as file:
        samples = np.frombuffer(file.readframes(file.getnframes()), np.int16)
    return whisper.transcribe([samples.astype(np.float32) / 32768])[0].strip()


def transcribe_files(whisper, paths):
    with ProcessPoolExecutor(4, get_context("spawn")) as processes:
        return list(processes.map(partial(transcribe_file, whisper), paths))


if __name__ == "__main__":
    print(*transcribe_files(share_whisper(), sys.argv[1:]), sep="\n")
