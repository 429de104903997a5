import numpy as np
import pytest
import torch

from sepmelody.dsp.pitch import hz_to_midi, midi_to_hz
from sepmelody.melody.track import read_melody_from
from sepmelody.prior.features import build_pitch_grid
from sepmelody.prior.interface import encode_pitch
from sepmelody.settings import ModelSettings


def decode_midi(midi):
    posterior = encode_pitch(torch.from_numpy(midi_to_hz(midi)).float(), build_pitch_grid()).T
    return hz_to_midi(read_melody_from(posterior, ModelSettings()).f0_hz)


def test_sharpening_scales_vibrato_by_its_filter_gain():
    phase_step = 2 * np.pi * 6 / 50
    vibrato = np.sin(phase_step * np.arange(200))
    gain = 1 + ModelSettings.sharpening * (2 - 2 * np.cos(phase_step))
    assert decode_midi(70 + 1.5 * vibrato)[1:-1] == pytest.approx(
        70 + 1.5 * gain * vibrato[1:-1], abs=0.02
    )


def test_sharpening_does_not_overshoot_at_note_changes():
    notes = np.repeat([60.0, 67.0, 63.0], 20)
    assert decode_midi(notes) == pytest.approx(notes, abs=0.02)
