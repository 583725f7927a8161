"""Shape arithmetic. Nothing here touches an array."""
