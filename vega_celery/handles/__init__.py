"""The handle that a caller gets for a task, and the snapshots, trees and events that a handle returns."""
